from cukiln_compilers.schema import AssemblyBody, Name


class ToyBody(AssemblyBody):
    kernel: Name
    text: str
