"""Whether a framework has a CUDA device, and the most memory that this process has used there."""

import importlib
import resource


def has_cuda(framework):
    library = importlib.import_module(framework)
    if framework == "torch":
        return library.cuda.is_available()
    if framework == "jax":
        return library.default_backend() == "gpu"
    return bool(library.config.list_physical_devices("GPU"))


def peak_megabytes(framework):
    """On the CPU, of the whole process."""
    library = importlib.import_module(framework)
    if not has_cuda(framework):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    elif framework == "torch":
        peak = library.cuda.max_memory_allocated()
    elif framework == "jax":
        peak = library.devices()[0].memory_stats()["peak_bytes_in_use"]
    else:
        peak = library.config.experimental.get_memory_info("GPU:0")["peak"]
    return peak // 10**6
