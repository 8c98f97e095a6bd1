"""The precision plugins, under the path that Lightning has for them."""

from truestep.runtime.precision import DoublePrecision, HalfPrecision, MixedPrecision, Precision

__all__ = ["DoublePrecision", "HalfPrecision", "MixedPrecision", "Precision"]
