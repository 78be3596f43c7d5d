"""Looks at a job's lease in Docket's stream, and ends it early."""


def deliveries(queue, name):
    return queue.xpending_range(f"{name}:stream", "docket-workers", "-", "+", 9)


def let_leases_lapse(queue, name, worker=None):
    """Those of one worker, or of all."""
    held = [
        each["message_id"]
        for each in deliveries(queue, name)
        if worker is None or each["consumer"].decode() == worker
    ]
    if held:
        queue.xclaim(f"{name}:stream", "docket-workers", "dead", 0, held, idle=60_000)
    queue.delete(f"{name}:leases:redelivery-sweep")
