"""`--workers`: processes that take requests, encode and decode, in front of the one that has the models and queues.

The server's side is `pool`, `publisher` and `worker_link`, and a worker's is `server_link` and `remote_queue`.
"""
