"""Score a model's pictures. docs/quality.md describes the scores and the gate."""

from ditlab.quality._gate import Gate
from ditlab.quality._judge import Judge, features, variety
from ditlab.quality._scores import kid, psnr

__all__ = ["Gate", "Judge", "features", "kid", "psnr", "variety"]
