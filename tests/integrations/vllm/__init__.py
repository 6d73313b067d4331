def platform():
    """The entry point that `site/` declares."""
    return f"{__name__}.cpu_platform.Platform"
