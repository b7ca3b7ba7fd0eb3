"""A node's `stack_trace`, where the tracer keeps only the frames of `forward` methods."""

import linecache
import sys
from functools import lru_cache
from traceback import FrameSummary, StackSummary

from torch.fx import proxy as upstream
from torch.utils._traceback import CapturedTraceback

cdef extern from "frameobject.h":
    """
    #define fastfx_frame_code(frame) ((PyObject*)PyFrame_GetCode((PyFrameObject*)(frame)))
    static PyObject* fastfx_frame_back(PyObject* frame) {
        PyObject* back = (PyObject*)PyFrame_GetBack((PyFrameObject*)frame);
        return back || PyErr_Occurred() ? back : Py_NewRef(Py_None);
    }
    #define fastfx_frame_line(frame) PyFrame_GetLineNumber((PyFrameObject*)(frame))
    #define fastfx_code_file(code) (((PyCodeObject*)(code))->co_filename)
    #define fastfx_code_name(code) (((PyCodeObject*)(code))->co_name)
    """
    object code_of "fastfx_frame_code"(object frame)
    object caller_of "fastfx_frame_back"(object frame)
    int line_of "fastfx_frame_line"(object frame) noexcept
    # Both are borrowed from the code object.
    void* file_of "fastfx_code_file"(object code) noexcept
    void* name_of "fastfx_code_name"(object code) noexcept

cdef object uninteresting_files = None


cdef forward_stack_trace():
    """The user's frames on the stack as text, outermost first, or None if there are none."""
    global uninteresting_files
    if uninteresting_files is None:
        # PyTorch imports this at the same moment, and no earlier, because it is slow to import.
        from torch.fx.experimental.symbolic_shapes import uninteresting_files
    uninteresting = uninteresting_files()
    frames = tuple([
        (file, number, function, source_line(file, number))
        for file, number, function in candidate_frames()
        if file not in uninteresting
    ])
    return formatted(frames) if frames else None


cdef source_line(file, number):
    """`linecache.getline`, with a short cut for a file that has been read."""
    entry = linecache.cache.get(file)
    if type(entry) is tuple and len(entry) == 4 and 1 <= number <= len(entry[2]):
        return entry[2][number - 1]
    return linecache.getline(file, number)


cdef inline bint is_candidate(str file, str function, set anchored) except -1:
    return (
        function == "forward"
        or file.endswith("torch/__init__.py")
        or (function in anchored and (file, function) in upstream._STACK_TRACE_ANCHORS)
    )


cdef list candidate_frames():
    """The file, line and function of each frame that PyTorch's filter would consider."""
    cdef set anchored = {name for _, name in upstream._STACK_TRACE_ANCHORS}
    code_cache = getattr(sys.modules.get("torch._inductor.codecache"), "PyCodeCache", None)
    from_inductor = getattr(code_cache, "linemaps", ())
    cdef list frames = []
    cdef str file, function
    frame = sys._getframe()
    while frame is not None:
        code = code_of(frame)
        file, function = <str>file_of(code), <str>name_of(code)
        if from_inductor and file in from_inductor:
            # PyTorch's capture adds the frames that Inductor's code was generated from.
            return [
                (each.filename, each.lineno, each.name)
                for each in CapturedTraceback.extract().summary()
                if is_candidate(each.filename, each.name, anchored)
            ]
        if is_candidate(file, function, anchored):
            frames.append((file, line_of(frame), function))
        frame = caller_of(frame)
    frames.reverse()
    return frames


def format_frames(tuple frames):
    summary = [FrameSummary(file, number, function) for file, number, function, _ in frames]
    return "".join(StackSummary.from_list(summary).format()).strip()


# A line's text is in the key, so a file that has been reloaded is formatted anew.
cdef object formatted = lru_cache(maxsize=4096)(format_frames)
