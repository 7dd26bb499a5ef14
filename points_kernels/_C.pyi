from typing import TypedDict

class BuildInfo(TypedDict):
    cpu_isa: str
    compiler: str
    cuda_architectures: list[str]

def build_info() -> BuildInfo: ...
def prefer_huge_pages(address: int, size: int, /) -> None: ...
