"""`--workers`: processes that take requests, encode and decode, in front of the one that has the models and queues.

The server's side is `pool` and `link`, and a worker's is `mirror` and `remote_queue`.
"""
