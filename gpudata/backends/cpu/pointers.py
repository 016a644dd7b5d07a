"""Calls from one compiled function to another by its address.

Linked in, the callee would be compiled again with each caller, and also for runs that never call it.
"""

from typing import Any

import numba
from numba import types
from numba.core import cgutils

from indexers.base.jit import intrinsic


def address_for(function: Any, *arguments: Any) -> int:
    """The address of a function that returns nothing, compiled for arguments of the same types as these."""
    signature = tuple(map(numba.typeof, arguments))
    function.compile(signature)
    compiled = function.overloads[signature]
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


@intrinsic
def call_at(_typing: Any, _address: Any, arguments: Any) -> Any:
    """(address, tuple of arguments). Nothing checks their types."""

    def build(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        convention, kinds = context.call_conv, tuple(arguments)
        callee = builder.inttoptr(args[0], convention.get_function_type(types.none, kinds).as_pointer())
        status, _ = convention.call_function(builder, callee, types.none, kinds, cgutils.unpack_tuple(builder, args[1]))
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)

    return types.none(types.int64, arguments), build
