"""Names for the values that Python's or torch's types cannot describe.

These are the only uses of `Any` in the package. Each name says what the value is.
"""

from typing import Any, TypeAlias

# A tensor, or tuples, lists and mappings of tensors and constants, as torch's pytrees are.
Pytree: TypeAlias = Any
# The context of an autograd Function. torch's own class lacks `saved_tensors` and a user's fields.
AutogradContext: TypeAlias = Any
# A module whose attributes are read by name. torch types every such attribute as Tensor | Module.
AnyModule: TypeAlias = Any
# The arguments of a kernel's operation: a NamedTuple of `kernels.arguments`, or its fields.
KernelArguments: TypeAlias = Any
# An object from a library that has no type stubs or is imported only on demand, such as Triton.
Untyped: TypeAlias = Any
# A parsed JSON value, whose reader knows the structure.
Json: TypeAlias = Any
JsonObject: TypeAlias = dict[str, Json]
# An argument that is only passed on to another function, which checks it.
Option: TypeAlias = Any
Options: TypeAlias = dict[str, Option]
# What `predict` returns. Its type depends on the likelihood or on the arguments.
Predictive: TypeAlias = Any
