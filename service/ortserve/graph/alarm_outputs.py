"""The extra outputs that rewrites add to a graph. Each is positive when the run went wrong without raising."""

EXACT_INTEGERS = 2**24 - 1
USE_CPU = "use ONNX Runtime's own CPU provider (provider 'cpu')"

LARGE_INTEGER = "ortserve.large_integer"
BAD_INDEX = "ortserve.bad_index"
BAD_DIVISOR = "ortserve.bad_divisor"
NOT_FINITE = "ortserve.not_finite"
LARGE_QUOTIENT = "ortserve.large_quotient"

MESSAGES = {
    BAD_DIVISOR: "an integer is divided by zero, or its quotient overflows",
    BAD_INDEX: "an index is out of range",
    LARGE_INTEGER: f"an integer overflows or passes 2**24, beyond which OpenVINO's int64 is not exact; {USE_CPU}",
    NOT_FINITE: (
        "a value inside it is NaN, infinite or above 1e19, which this provider could turn into an ordinary number; "
        f"if the model is made for such values, {USE_CPU}"
    ),
    LARGE_QUOTIENT: f"fmod divides by a number too small for OpenVINO to find the remainder; {USE_CPU}",
}
