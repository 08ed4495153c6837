"""The codec: frame types, references, entropy coding and the container. Compiled by mypyc; no I/O."""


def is_compiled() -> bool:
    from mlvcd.codec import rans

    return not str(rans.__file__).endswith(".py")
