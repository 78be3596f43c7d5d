"""CUDA C++ sources, and what NVRTC itself makes of them."""

from cuda.bindings import nvrtc

from tests.support.kernels import new_number


def storing(value=None, before=""):
    return (
        f'{before}\nextern "C" __global__ void store(int* p) {{ *p = {value or new_number()}; }}\n'
    )


def direct(source, *flags):
    """PTX and cubin from NVRTC in this process."""
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    assert not nvrtc.nvrtcCompileProgram(program, len(flags), [f.encode() for f in flags])[0]
    ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    if cubin:
        nvrtc.nvrtcGetCUBIN(program, cubin)
    return ptx.rstrip(b"\0").decode(), bytes(cubin) or None
