"""How it is computed: segments, the kernel IR, the back ends and the host function."""
