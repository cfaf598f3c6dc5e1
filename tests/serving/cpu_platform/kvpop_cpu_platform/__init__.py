def platform() -> str:
    return "kvpop_cpu_platform.platform.CpuWithoutTriton"
