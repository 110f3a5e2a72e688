"""The exceptions and warnings that are ours. Bad arguments raise PyTorch's built-in types."""


class IndexOutOfRange(IndexError, RuntimeError):
    """An index was outside its dimension. PyTorch raises one base or the other, by op."""


class SetupError(RuntimeError):
    """This machine cannot run kernels as it is. The message says why, and how to mend it."""


class CompileError(RuntimeError):
    """A kernel did not compile. The message holds the compiler's log."""


class NotEmulated(CompileError, NotImplementedError):
    """The emulator cannot run this part of CUDA as a GPU would, so it refuses to."""


class KernelFault(RuntimeError):
    """The emulator stopped a kernel at something that is undefined on a GPU.

    Attributes:
        kind: For a `RawKernel`, "memory", "race", "deadlock" or "trap".
    """

    kind = ""


class EmulationWarning(UserWarning):
    """A call on CPU tensors ran on the emulator, which is for checking and not for speed."""
