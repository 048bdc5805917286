"""`rabbet serve`. Only `cluster` and `replicas` need Ray.

The command's process speaks HTTP, checks requests and gathers them in one queue. Ray Serve keeps the replicas alive,
and carries groups of requests to them.
"""
