cdef inline bint is_debugging(logger) except -1:
    """Whether a logger prints debug messages. It caches its answers until a level changes."""
    level = 10  # logging.DEBUG
    return logger._cache.get(level) is not False and logger.isEnabledFor(level)
