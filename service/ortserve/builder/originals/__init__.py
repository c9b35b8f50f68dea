"""Models as their authors ran them. The loaders of sources and of tasks make these, and the build reads them."""
