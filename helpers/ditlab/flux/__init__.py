"""What notebook 07 builds and needs around a Flux pipeline. `ditlab.load_flux` loads one."""

from ditlab._compiler import check_compiler
from ditlab._requests import Settings, check_size
from ditlab.flux._compile import compile_for_sizes
from ditlab.flux._pipeline import settings_of
from ditlab.flux._postprocess import ContentFilter, postprocess, read_watermark

__all__ = [
    "ContentFilter",
    "Settings",
    "check_compiler",
    "check_size",
    "compile_for_sizes",
    "postprocess",
    "read_watermark",
    "settings_of",
]
