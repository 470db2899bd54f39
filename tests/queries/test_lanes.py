"""Requests that overlap."""

import asyncio
import threading

import httpx

from exporter.web.access import Gate
from exporter.web.app import make_app
from tests.support.dumps import samples, write_jsonl


def test_searches_hold_up_no_other_request_and_equal_ones_share_a_scan(rig):
    write_jsonl(rig.run / "0.jsonl", samples(4))
    rig.settle()
    stream, scans, released = rig.context.workers.stream, [], threading.Event()

    def slow_scans(function, *arguments):
        if function.__name__ == "read_requests":
            scans.append(arguments)
            assert released.wait(20)
        return stream(function, *arguments)

    rig.context.workers.stream = slow_scans
    transport = httpx.ASGITransport(make_app(rig.context, rig.exposition, Gate(token=None), False))

    async def requests():
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            searches = [
                asyncio.create_task(client.get(f"/api/v1/search?run=run&q=answer+{n % 5}"))
                for n in range(10)
            ]
            for path in ("/metrics", "/api/v1/steps", "/api/v1/samples", "/api/v1/sample"):
                response = await client.get(f"{path}?run=run&step=0&sample_index=1")
                assert response.status_code == 200
            assert not any(search.done() for search in searches)
            released.set()
            return [response.json()["total"] for response in await asyncio.gather(*searches)]

    assert asyncio.run(requests()) == [1, 1, 1, 1, 0] * 2
    assert len(scans) == 5
