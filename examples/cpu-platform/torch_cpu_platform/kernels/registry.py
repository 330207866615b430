KERNELS = {}


def kernel(function):
    """Stand in for the `torch.ops._C` kernel of the same name."""
    KERNELS[function.__name__] = function
    return function
