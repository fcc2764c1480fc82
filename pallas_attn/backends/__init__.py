"""Back ends differ only in how tiles move and multiply. Each has `unsupported`, `forward` and `backward`."""
