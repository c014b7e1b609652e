"""Connections that are made with a cluster's keys."""

import pickle
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest

from hloflow.flows.cluster.keys import temporary_keys


def connected(keys):
    server = keys.get_listen_args("scheduler")["ssl_context"]
    client = keys.get_connection_args("worker")["ssl_context"]
    one, other = socket.socketpair()
    with ThreadPoolExecutor(1) as pool:
        accepted = pool.submit(server.wrap_socket, one, server_side=True)
        return client.wrap_socket(other), accepted.result()


def test_a_lost_connection_leaves_the_others_of_its_thread_working():
    keys = pickle.loads(pickle.dumps(temporary_keys()))  # As a worker gets them.
    (gone, lost), (far, near) = connected(keys), connected(keys)
    with lost, far, near:
        gone.close()
        with pytest.raises((ConnectionError, ssl.SSLEOFError)):
            lost.send(b"x")
        near.setblocking(False)
        with pytest.raises(ssl.SSLWantReadError):
            near.recv(1)
        far.send(b"y")
        assert near.recv(1) == b"y"
