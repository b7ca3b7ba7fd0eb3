__pyx_capi__: dict[str, object]
simple_call_counter: dict[str, int]

def set_verifying(verify: bool) -> None: ...
