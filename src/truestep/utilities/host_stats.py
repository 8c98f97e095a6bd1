"""The machine's memory and load."""


def host_stats(prefix: str) -> dict[str, float]:
    """The percentages in use of memory, of the processors since the last call, and of swap."""
    try:
        import psutil
    except ModuleNotFoundError:
        raise ModuleNotFoundError("CPU and MPS statistics need psutil: pip install psutil", name="psutil") from None
    return {
        f"{prefix}_vm_percent": psutil.virtual_memory().percent,
        f"{prefix}_percent": psutil.cpu_percent(),
        f"{prefix}_swap_percent": psutil.swap_memory().percent,
    }
