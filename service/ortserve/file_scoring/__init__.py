"""`ortserve predict`: a file or a folder through the pipeline, with no server."""
