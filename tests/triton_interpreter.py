"""Spares Triton's interpreter work that changes no result, which is most of its time."""

import dataclasses
import functools
import inspect

import triton
from triton.language import core
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter


def hasten():
    if not triton.__version__.startswith("3.6."):  # these are private names, so another release runs as it is
        return
    builder = interpreter.interpreter_builder
    if not builder.options.debug:  # else each integer sum is made again in 64 bits, for an assertion that is left out
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    _remember_numpy_types()
    _remember_block_types()
    _remember_operands_that_fit()
    _call_builtins_directly()
    _patch_once_for_each_launch()


def _remember_numpy_types():
    convert, known = interpreter._get_np_dtype, {}
    interpreter._get_np_dtype = lambda kind: known.get(kind.name) or known.setdefault(kind.name, convert(kind))


def _remember_block_types():
    """Each result checks and describes its type and its shape anew, though a kernel has only a few of them."""
    make_type, make_tensor, types, tensors = core.block_type.__init__, core.tensor.__init__, {}, {}

    def block_type(self, element_ty, shape):
        key = element_ty.name, *[getattr(size, "value", size) for size in shape]
        if key in types:
            self.__dict__ = types[key]
        else:
            make_type(self, element_ty, shape)
            types[key] = self.__dict__

    def tensor(self, handle, type):
        if known := tensors.get(type.name):
            self.handle, (self.shape, self.numel, self.type, self.dtype) = handle, known
        else:
            make_tensor(self, handle, type)
            tensors[type.name] = self.shape, self.numel, self.type, self.dtype

    core.block_type.__init__, core.tensor.__init__ = block_type, tensor
    core.block_type.with_element_ty = _by_types(core.block_type.with_element_ty)


def _by_types(method):
    known = {}

    def remembered(one, other):
        key = one.name, other.name
        return known.get(key) or known.setdefault(key, method(one, other))

    return remembered


def _remember_operands_that_fit():
    """Two tensors that passed the checks, and needed no cast or broadcast, stand for all tensors of their types."""

    def skipping(check):
        fitting = set()

        def checked(self, lhs, rhs, *flags, **named):
            if type(lhs) is not core.tensor or type(rhs) is not core.tensor or named:
                return check(self, lhs, rhs, *flags, **named)
            if (key := (lhs.type.name, rhs.type.name, flags)) in fitting:
                return lhs, rhs
            left, right = check(self, lhs, rhs, *flags)
            if left is lhs and right is rhs:
                fitting.add(key)
            return left, right

        return checked

    for name in ("binary_op_type_checking_impl", "bitwise_op_type_checking_impl", "broadcast_impl_value"):
        setattr(TritonSemantic, name, skipping(getattr(TritonSemantic, name)))


def _call_builtins_directly():
    """Two wrappers copy the arguments of every operation, and every launch searches the language for the operations."""

    def direct(builtin):
        function, semantic = getattr(builtin, "__wrapped__", builtin), interpreter.interpreter_semantic
        return lambda *args, _semantic=None, **kwargs: function(*args, _semantic=semantic, **kwargs)

    @functools.cache
    def builtins_of(owner):
        return [(name, member, direct(member)) for name, member in inspect.getmembers(owner, core.is_builtin)]

    def patch(owner, builder, scope):
        for name, builtin, replacement in builtins_of(owner):
            if getattr(owner, name) is builtin:
                scope.set_attr(owner, name, replacement)

    interpreter._patch_builtin = patch


def _patch_once_for_each_launch():
    """At every call of a Triton function, the interpreter searches the whole language for what it has yet to patch."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_anew(*args, **kwargs):
        patched.clear()  # the end of a launch undoes its patches
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_anew
