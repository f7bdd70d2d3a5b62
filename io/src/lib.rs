//! Millrace's pinned event loops, sockets and queues between cores.
