"""The server as its clients see it, on the tiny BLIP-2."""

import io
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import httpx
import openai
import pytest
from PIL import Image

from lavis_cl.cli import main
from lavis_cl.serving import limits
from lavis_cl.serving.jobs import JobQueue
from lavis_cl.serving.model import ChatModel
from tests import forked
from tests.serving.running import asking, chat, client_of, image_part, pieces, running, text, wait_until
from tests.tiny_runs import CHECKOUT, TASKS, predictions

pytestmark = pytest.mark.slow


def picture(size, format="PNG"):
    Image.new("1" if format == "PNG" else "RGB", size).save(data := io.BytesIO(), format)
    return data.getvalue()


def post(client, body, **headers):
    content = body if not isinstance(body, dict) else json.dumps(body)
    return httpx.post(f"{client.base_url}chat/completions", content=content, headers=headers, trust_env=False)


@contextmanager
def held(model, client):
    """Keeps the model busy, so that requests pile up. Yields the jobs that arrive, and the sizes of their batches."""
    jobs, sizes, is_busy, may_go_on = [], [], threading.Event(), threading.Event()
    features, add = model._features, JobQueue.add

    def slowly(images):
        if is_busy.is_set():
            sizes.append(len(images))
        is_busy.set()
        may_go_on.wait(120)
        return features(images)

    def noting(queue, job):
        add(queue, job)
        jobs.append(job)

    with patch.object(model, "_features", slowly), ThreadPoolExecutor(32) as threads:
        first = threads.submit(chat, client, picture((8, 8)), "how many?")
        is_busy.wait(120)
        try:
            with patch.object(JobQueue, "add", noting):
                yield threads, jobs, sizes
        finally:
            may_go_on.set()
        first.result()


def test_the_whole_model_is_listed_first(client):
    assert [model.id for model in client.models.list()] == ["trained", *(f"expert:{task}" for task in TASKS), "bare"]


def test_requests_that_arrive_together_share_a_batch_and_get_the_answers_of_the_run(client, model, scored):
    lines = scored[::3][:8]
    assert len({line["expert"] for line in lines}) > 1
    with held(model, client) as (threads, jobs, sizes):
        answers = [threads.submit(chat, client, line["image"], line["question"], temperature=0) for line in lines]
        wait_until(lambda: len(jobs) == len(lines))
    assert sizes == [len(lines)]
    for line, answer in zip(lines, answers, strict=True):
        assert (text(answer.result()), answer.result().expert) == (line["prediction"], line["expert"])
    reply = model.ask(lines[0]["image"], lines[0]["question"])
    assert answers[0].result().confidence == pytest.approx(reply.confidence, abs=1e-4)


def test_a_name_chooses_one_expert_or_the_bare_backbone(client, model, scored, finished_run):
    zero_shot = predictions(finished_run, "zero_shot")
    pairs = zip(scored, zero_shot, strict=True)
    line, before = next((line, before) for line, before in pairs if line["prediction"] != before["prediction"])
    bare = chat(client, line["image"], line["question"], "bare")
    assert (text(bare), bare.expert, bare.declined) == (before["prediction"], None, False)
    for index, task in enumerate(TASKS):
        (wanted,) = model._model.answer(model._features([line["image"]]), [line["question"]], index)
        found = chat(client, line["image"], line["question"], f"expert:{task}")
        assert (text(found), found.expert, found.model) == (wanted.text, task, f"expert:{task}")


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_examples_of_the_docs_run_as_they_are_written(client, model, scored, tmp_path, monkeypatch, capsys):
    def example(page, pattern):
        found = re.search(pattern, (CHECKOUT / page).read_text("utf-8"), re.S)[1]
        return found.replace(":8000", f":{client.base_url.port}")

    monkeypatch.chdir(tmp_path)
    Image.open(scored[0]["image"]).save("photo.jpg")
    wanted = model.ask("photo.jpg", "How many boats are there?")
    printed = subprocess.check_output(["bash", "-c", example("docs/serving.md", r"```bash\n(curl .*?)```")])
    assert json.loads(printed)["choices"][0]["message"]["content"] == wanted.answer
    exec(example("docs/serving.md", r"```python\n(.*?)```"), {})
    assert capsys.readouterr().out == f"{wanted.answer} {wanted.expert}\n"


def test_usage_and_the_finish_reason_are_true(client, model, scored):
    line, backbone = scored[0], model._model.backbone
    done = chat(client, line["image"], line["question"], max_tokens=10**6)
    read, written = (
        len(backbone.tokenizer(said).input_ids) for said in (backbone.prompt(line["question"]), text(done))
    )
    assert done.choices[0].finish_reason == "stop"
    assert (done.usage.prompt_tokens, done.usage.completion_tokens) == (read, written)
    assert done.usage.total_tokens == read + written
    cut = chat(client, line["image"], line["question"], max_completion_tokens=1)
    assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 1)


def test_a_stream_holds_the_same_answer(client, scored):
    line = scored[0]
    chunks = list(chat(client, line["image"], line["question"], stream=True, stream_options={"include_usage": True}))
    assert "".join(pieces(chunks)) == line["prediction"]
    assert (chunks[-2].choices[0].finish_reason, chunks[-2].expert) == ("stop", line["expert"])
    assert chunks[-1].usage == chat(client, line["image"], line["question"]).usage


def test_a_temperature_samples_and_a_seed_repeats_the_sample(client, scored):
    def sample(seed):
        return text(chat(client, scored[0]["image"], "what is it?", temperature=2, seed=seed, max_tokens=4))

    samples = [*map(sample, range(4))]
    assert len(set(samples)) > 1 and samples == [*map(sample, range(4))]


def user(*parts):
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": "why?"}]}]}


def address(url):
    return user({"type": "image_url", "image_url": {"url": url}})


SMALL = picture((8, 8))
TURNS = [*asking(SMALL, "why?"), {"role": "assistant", "content": "so"}, {"role": "user", "content": "and?"}]


@pytest.mark.parametrize(
    ("changes", "status", "message"),
    [
        ({"model": "expert:cuont"}, 404, "did you mean 'expert:count'"),
        ({"messages": []}, 400, "messages: List should have at least 1"),
        ({"messages": TURNS[:2]}, 400, "begin and end with 'user'"),
        ({"messages": TURNS}, 400, "cannot read a conversation"),
        ({"messages": asking(SMALL, " ")}, 400, "has no text"),
        ({"messages": asking(SMALL, "why " * 2400), "stream": True}, 400, "is longer than"),
        ({"messages": asking(SMALL, "why " * 2400), "model": "bare"}, 400, "is longer than"),
        ({"messages": asking(SMALL, "why " * 3000)}, 400, "10,000 characters"),
        (user(), 400, "cannot answer without an image"),
        (user({"type": "video_url"}), 400, "video_url"),
        (user(image_part(SMALL), image_part(picture((9, 9)))), 400, "one image"),
        (user(image_part(picture((8, 8), "TIFF"))), 400, "none of PNG"),
        (user(image_part(picture((8000, 8000)))), 413, "51,000,000 pixels"),
        (user(image_part(picture((1, 101)))), 413, "100 times as long"),
        (address("data:image/png;base64,A"), 400, "not valid base64"),
        ({"n": 2}, 400, "does not support 'n'"),
        ({"stop": ["."]}, 400, "does not support 'stop'"),
        ({"temperature": 1, "top_p": 0.5}, 400, "top_p"),
        ({"temperature": -1}, 400, "temperature"),
        ({"max_tokens": 0}, 400, "max_tokens"),
    ],
)
def test_a_bad_request_gets_an_error_in_openai_s_form(client, changes, status, message):
    response = post(client, {"model": "trained", "messages": asking(SMALL, "why?")} | changes)
    assert response.status_code == status
    error = response.json()["error"]
    assert message in error["message"] and error.keys() == {"message", "type", "param", "code"}


def test_parameters_that_ask_for_nothing_are_taken(client):
    neutral = {"n": 1, "top_p": 0.5, "stop": None, "temperature": None, "user": "me", "presence_penalty": 0.0}
    assert post(client, {"model": "trained", "messages": asking(SMALL, "why?")} | neutral).status_code == 200


def test_no_url_is_fetched_and_no_file_is_read(client, scored):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        for url in (f"http://127.0.0.1:{bait.getsockname()[1]}/a.png", scored[0]["image"].as_uri(), scored[0]["image"]):
            assert "fetches no URL or file" in post(client, {"model": "trained"} | address(str(url))).text
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_a_body_must_be_json_and_within_the_limit(client, monkeypatch):
    monkeypatch.setattr(limits, "MAX_REQUEST_BYTES", 1000)
    assert "Invalid JSON" in post(client, b"{").json()["error"]["message"]
    for body in (b" " * 1001, iter([b" " * 600] * 2)):  # the second does not state its length
        assert post(client, body).json()["error"]["code"] == "request_too_large"
    with pytest.raises(openai.NotFoundError, match="only GET /"):
        client.completions.create(model="trained", prompt="why?")


def test_a_bad_request_harms_no_other_in_its_batch(client, model, scored):
    line = scored[0]
    with held(model, client) as (threads, jobs, _):
        images = [line["image"], line["image"].read_bytes()[:-40], line["image"]]
        good, truncated, other = (threads.submit(chat, client, image, line["question"]) for image in images)
        wait_until(lambda: len(jobs) == 3)
    assert text(good.result()) == text(other.result()) == line["prediction"]
    assert isinstance(truncated.exception(), openai.BadRequestError)
    with patch.object(model, "_features", side_effect=MemoryError), pytest.raises(openai.InternalServerError):
        chat(client, line["image"], line["question"])
    assert text(chat(client, line["image"], line["question"])) == line["prediction"]


def test_a_full_queue_refuses_at_once_and_a_client_that_leaves_frees_its_place(client, model, scored, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPEN_REQUESTS", 2)
    line = scored[0]
    body = json.dumps({"model": "trained", "messages": asking(line["image"], line["question"])})
    with held(model, client) as (threads, jobs, sizes):
        with socket.create_connection((client.base_url.host, client.base_url.port)) as leaving:
            head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
            leaving.sendall(f"{head}\r\n\r\n{body}".encode())
            wait_until(lambda: jobs)
            with pytest.raises(openai.RateLimitError):
                chat(client, line["image"], line["question"])
        wait_until(lambda: post(client, b"").status_code == 400)
        staying = threads.submit(chat, client, line["image"], line["question"])
        wait_until(lambda: len(jobs) == 2)
    assert text(staying.result()) == line["prediction"] and sizes == [1]


def test_another_site_s_page_cannot_call_it(client):
    body, own = {"model": "trained", "messages": asking(SMALL, "why?")}, f"localhost:{client.base_url.port}"
    assert post(client, body, Host=own, Origin=f"http://{own}").status_code == 200
    for headers in (
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Host": own, "Origin": "http://localhost:1"},
        {"Host": "other.example", "Origin": "http://other.example"},
    ):
        response = post(client, body, **headers)
        assert response.status_code == 403 and "access-control-allow-origin" not in response.headers


def test_a_key_is_asked_of_every_call_and_then_any_name_will_do(model):
    with running(model, "secret") as client:
        assert client.models.list().data
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
        assert post(client, b"").status_code == 401
        assert post(client, b"", Host="lab.example", Authorization="Bearer secret").status_code == 400


def test_the_command_refuses_an_open_host_without_a_key_and_a_port_in_use(client, finished_run, capsys, monkeypatch):
    monkeypatch.delenv("LAVIS_CL_API_KEY", raising=False)
    with patch("socket.create_server", side_effect=AssertionError):
        assert main(["serve", str(finished_run), "--host", "0.0.0.0"]) == 1
    assert "set LAVIS_CL_API_KEY" in capsys.readouterr().err
    assert main(["serve", str(finished_run), "--port", str(client.base_url.port)]) == 1
    assert "already in use" in capsys.readouterr().err


def serve_until_the_first_request(run, printed):
    """In another process. SIGTERM comes while the model is at work."""
    features = ChatModel._features

    def interrupted(model, images):
        os.kill(os.getpid(), signal.SIGTERM)
        threading.Event().wait(0.5)  # uvicorn looks for a signal ten times a second
        return features(model, images)

    ChatModel._features = interrupted
    with Path(printed).open("w") as sys.stdout:
        main(["serve", run, "--port", "0"])


def test_sigterm_lets_a_running_request_finish(finished_run, scored, tmp_path):
    printed, line = tmp_path / "printed", scored[0]
    printed.touch()
    with ThreadPoolExecutor(1) as thread:
        server = thread.submit(forked.call, serve_until_the_first_request, str(finished_run), printed)
        wait_until(lambda: server.done() or printed.read_text().endswith("\n"))
        assert not server.done(), server.result().stderr
        with client_of(printed.read_text().split()[-1]) as client:
            assert text(chat(client, line["image"], line["question"])) == line["prediction"]
    assert server.result().returncode == -signal.SIGTERM and "Traceback" not in server.result().stderr
