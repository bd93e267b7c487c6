"""Mixed requests with cancels, disconnects and bad input, for a server on a tiny float32 model.

A seeded request gives the same tokens however it is batched, so each reply must equal the one that it got alone.
"""

import asyncio
import random
from collections import Counter
from contextlib import suppress

import httpx

from tests.support.families import TINY
from tests.support.servers import events

CLIENTS, DIFFERENT_REQUESTS = 32, 40
MOST_GROWTH = 16 << 20  # of the server's memory, over the last two thirds of the requests
KINDS = {"plain": 6, "streamed": 6, "left in the stream": 2, "left early": 2, "left in the body": 1, "bad": 3}
BAD_FIELDS = {"temperature": -1}, {"prompt": [10**6]}, {"prompt": []}, {"n": 10**4}, {"tools": [{}]}, {"stop": 1}


def soak(server, requests):
    """Returns how many requests of each kind it made."""
    rng = random.Random(0)
    bodies = [_random_request(rng) for _ in range(DIFFERENT_REQUESTS)]
    cases = [(route, body, _tokens([server.http.post(route, json=body).json()])) for route, body in bodies]
    jobs = [(kind, *rng.choice(cases)) for kind in rng.choices(list(KINDS), list(KINDS.values()), k=requests)]
    memory = []
    for part in jobs[: requests // 3], jobs[requests // 3 :]:
        asyncio.run(asyncio.wait_for(_run(server.url, iter(part), rng), 60 + len(part)))
        server.wait_until_idle()
        memory.append(server.metrics()["process_resident_memory_bytes"])
    metrics, kinds = server.metrics(), Counter(kind for kind, *_ in jobs)
    print(f"{dict(kinds)}, memory {memory}, {metrics['num_preemptions_total']} preemptions")
    assert memory[1] - memory[0] < MOST_GROWTH
    assert metrics["requests_finished_total:abort"] and metrics["num_preemptions_total"]
    assert metrics["prefix_cache_hits_total"] and "Traceback" not in server.log
    return kinds


def _random_request(rng):
    shared = random.Random(rng.randrange(3)).choices(range(6, TINY["vocab_size"]), k=rng.choice([0, 0, 64, 130]))
    prompt = shared + rng.choices(range(6, TINY["vocab_size"]), k=rng.randint(1, 60))
    body = {"max_tokens": rng.randint(1, 24), "n": rng.choice([1, 1, 3]), "seed": rng.randrange(2**32)}
    body |= {"temperature": rng.choice([0, 1]), "top_k": rng.choice([0, 5]), "return_token_ids": True}
    body |= rng.choice([{}, {"stop": ["7 w"]}, {"repetition_penalty": 1.3}, {"ignore_eos": True}])
    if rng.random() < 0.3:
        messages = [{"role": "user", "content": " ".join(f"w{token}" for token in prompt)}]
        return "/v1/chat/completions", body | {"messages": messages}
    return "/v1/completions", body | {"prompt": prompt} | rng.choice([{}, {}, {"echo": True, "logprobs": 2}])


def _tokens(chunks):
    """Each choice's tokens, text and finish reason."""
    replies = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        tokens, text, _ = replies.get(choice["index"], ([], "", None))
        new = choice["text"] if "text" in choice else choice.get("delta", choice.get("message"))["content"]
        replies[choice["index"]] = tokens + choice["token_ids"], text + new, choice["finish_reason"]
    return replies


async def _run(url, jobs, rng):
    async def client():
        async with httpx.AsyncClient(base_url=url, timeout=120, trust_env=False, verify=False) as http:
            for job in jobs:
                await _send(http, rng, *job)

    await asyncio.gather(*(client() for _ in range(CLIENTS)))


async def _send(http, rng, kind, route, body, expected):
    endless = body | {
        "max_tokens": 800,
        "ignore_eos": True,
        "stream": kind == "left in the stream" or rng.random() < 0.5,
    }
    if kind == "plain":
        assert _tokens([(await http.post(route, json=body)).json()]) == expected
    elif kind == "streamed":
        assert _tokens(events((await http.post(route, json=body | {"stream": True})).text.splitlines())) == expected
    elif kind == "bad":
        response = await http.post("/v1/completions", json={"prompt": [7]} | rng.choice(BAD_FIELDS))
        assert response.status_code == 400 and response.json()["error"]["message"]
    elif kind == "left in the stream":
        async with http.stream("POST", route, json=endless) as response:
            lines = (line async for line in response.aiter_lines() if line and not line.startswith(":"))
            assert (await anext(lines)).startswith("data: {")
    else:
        await _hang_up(http.base_url, http.build_request("POST", route, json=endless), kind == "left early", rng)


async def _hang_up(url, request, sends_all, rng):
    _, writer = await asyncio.open_connection(url.host, url.port)
    headers = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    writer.write(f"POST {request.url.path} HTTP/1.1\r\n{headers}\r\n".encode())
    writer.write(request.content if sends_all else request.content[:-9])
    await asyncio.sleep(rng.uniform(0, 0.05))
    writer.close()
    with suppress(ConnectionError):
        await writer.wait_closed()
