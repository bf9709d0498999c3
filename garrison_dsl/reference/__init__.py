"""What a kernel means, in float64, and how far a correct result may be from that. Independent of the passes."""

from garrison_dsl.ir.precision import Precision
from garrison_dsl.reference.allowed import allowed_precision
from garrison_dsl.reference.comparison import Comparer, Comparison, compare
from garrison_dsl.reference.output import reference

__all__ = ["Comparer", "Comparison", "Precision", "allowed_precision", "compare", "reference"]
