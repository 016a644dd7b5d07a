"""The test servers themselves: other tests mean nothing unless the faults really happen."""

import http.client
import ssl
import urllib.error
import urllib.request

import psutil
import pytest

from tests.stores.servers import LOOPBACK

DATA = bytes(range(200))


def fetch(url, timeout=10, context=None, **headers):
    with urllib.request.urlopen(
        urllib.request.Request(url, headers=headers), timeout=timeout, context=context
    ) as reply:
        return reply.read()


def test_the_server_uses_loopback_only(server):
    (weed,) = psutil.Process(server.pid).children()
    connections = weed.net_connections("inet")
    assert sum(each.status == psutil.CONN_LISTEN for each in connections) == 8
    assert {end.ip for each in connections for end in (each.laddr, each.raddr) if end} == {LOOPBACK}


def test_only_the_public_bucket_is_open_to_all(place, private_place, tls_proxy, certificate):
    for each in (place, private_place):
        each.write("a", DATA)
    assert fetch(f"{tls_proxy.url}/{place.key}/a", context=ssl.create_default_context(cafile=certificate)) == DATA
    with pytest.raises(urllib.error.HTTPError, match="403"):
        fetch(f"{private_place.http}/a")


def test_faults_happen_as_often_as_asked(place, proxy):
    place.write("a", DATA)
    url = f"{place.http}/a"
    proxy.answer(500, path="other")
    proxy.ignore_range(skip=1, times=1)
    assert [fetch(url, Range="bytes=3-4") for _ in range(3)] == [DATA[3:5], DATA, DATA[3:5]]
    assert [(each.status, each.nbytes) for each in proxy.requests] == [(206, 2), (200, 200), (206, 2)]
    for plant, error in [
        (proxy.cut, http.client.IncompleteRead),
        (proxy.drop, http.client.RemoteDisconnected),
        (proxy.lose_reply, http.client.RemoteDisconnected),
        (proxy.hang, TimeoutError),
    ]:
        plant(times=1)
        with pytest.raises(error):
            fetch(url, timeout=0.2 if error is TimeoutError else 10)
    with proxy.down(), pytest.raises(urllib.error.URLError, match="refused"):
        fetch(url)
    assert fetch(url) == DATA
