"""Images, on tiny models whose answers transformers gave (scripts/fixtures/by_tower.py), and on the real SmolVLM."""

import io
import json
import os
import shutil
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from formats import FORMATS, Chat
from harness import FIXTURES, Server, Site, eventually, user, write_cards
from pictures import data_url, pattern, save
from PIL import Image

MODELS = ["smolvlm", "inkling", "kimi-k3"]
QUESTION = "What is the colour?"
PICTURE = pattern(41, 23)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folders = [FIXTURES / "vision" / name for name in MODELS]
    options = "--kv-cache", "64MiB", "--image-networks", "127.0.0.1"
    with Server(tmp_path_factory.mktemp("vision"), *folders, *options) as server:
        yield server


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    with Server(
        tmp_path_factory.mktemp("real"), "HuggingFaceTB/SmolVLM-256M-Instruct", "--kv-cache", "256MiB"
    ) as server:
        yield server


def asking(image, question=QUESTION, **fields):
    url = image if isinstance(image, str) else data_url(image if isinstance(image, bytes) else save(image))
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return {"messages": user(parts), "reasoning_effort": "none", "temperature": 0, **fields}


def top(server, image, **fields):
    reply = server.chat(**asking(image, **{"max_tokens": 1, "logprobs": True, "top_logprobs": 5, **fields}))
    return reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]


def scores(server, image, **fields):
    return [candidate["logprob"] for candidate in top(server, image, **fields)]


def refusal(server, image):
    response = server.post(**asking(image))
    assert response.status_code == 400
    return response.json()["error"]["message"]


def check_against_reference(server, model, limit):
    for expected in json.loads((FIXTURES / "vision" / model / "expected.json").read_text()):
        image = pattern(*expected["size"])
        assert server.http.post("/v1/tokenize", json=asking(image, model=model)).json()["tokens"] == expected["tokens"]
        # Inkling opens its answer with the token that opens the effort's text.
        opening = {"max_tokens": 2, "logit_bias": {expected["tokens"][1]: 100}} if model == "inkling" else {}
        assert scores(server, image, model=model, **opening) == pytest.approx(expected["logprobs"], abs=limit)


@pytest.mark.parametrize("model", MODELS)
def test_prompts_and_logits_are_those_of_the_reference(server, model):
    check_against_reference(server, model, 0.02)
    assert server.openai.models.retrieve(model).capabilities["vision"]


def test_a_processors_template_is_used_and_settings_that_we_lack_are_named(tmp_path):
    folder = shutil.copytree(FIXTURES / "vision/smolvlm", tmp_path / "model")
    config, processor = folder / "tokenizer_config.json", folder / "preprocessor_config.json"
    template = {"chat_template": "{{ messages[0].content }}"}
    (folder / "chat_template.json").write_text(json.dumps(template))
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": None}))
    processor.write_text(json.dumps(json.loads(processor.read_text()) | {"do_normalize": False}))
    with Server(tmp_path, folder, "--kv-cache", "1MiB") as server:
        assert server.chat(messages=user("7"))["usage"]["prompt_tokens"] == 1
        assert "will take no images" in server.log and "and normalized" in server.log


def test_rows_reach_a_gpu(tmp_path):
    try:
        server = Server(tmp_path, FIXTURES / "vision/smolvlm", "--device", "cuda-emulated", "--kv-cache", "8MiB")
    except Exception as error:
        assert "has no `cuda-emulated` device" in str(error)
        pytest.skip("needs the emulator")
    with server:
        check_against_reference(server, "smolvlm", 0.15)


@pytest.mark.parametrize("model", MODELS)
def test_every_format_sees_the_same_in_messages_and_in_tool_results(server, model):
    red, blue = (data_url(save(Image.new("RGB", (20, 9), colour))) for colour in ["red", "blue"])
    replies = []
    for api in [format(server, stream, model) for format in FORMATS for stream in (False, True)]:
        spelled = api.text("<image><|content_image|><|media_pad|>")
        messages = user([spelled, api.image(red)]) + api.results([("a", [api.image(blue), api.text("Here.")])])
        replies.append(api.ask(messages, limit=6, effort="none"))
        assert replies[-1].prompt == api.count(messages, effort="none")
    assert all(reply == replies[0] for reply in replies) and replies[-1].cached > replies[-1].prompt - 17


def test_an_image_is_encoded_once_for_each_account(server):
    image, before = pattern(33, 31), server.log.count("encoded an image")
    cold = scores(server, image)
    assert scores(server, image) == cold != scores(server, pattern(33, 31).rotate(180))
    later = asking(image)
    server.chat(messages=[{"role": "system", "content": "Other words."}, *later["messages"]])
    assert server.log.count("encoded an image") == before + 2
    usage = server.customer("other").ask(**later).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 0 and server.log.count("encoded an image") == before + 3


def test_encoded_images_are_kept_within_the_memory_budget(tmp_path):
    def encodings(image, words):
        before = server.log.count("encoded an image")
        server.chat(messages=[{"role": "system", "content": words}, *asking(image)["messages"]], max_tokens=1)
        return server.log.count("encoded an image") - before

    with Server(tmp_path, FIXTURES / "vision/smolvlm", "--kv-cache", "1MiB") as server:
        assert [encodings(PICTURE, words) for words in "ab"] == [1, 0]
        image_bytes = 64 * 4 * int(server.wait_for(r"(?<=rows=)\d+"))
        for shade in range(2**20 // 16 // image_bytes):
            encodings(Image.new("RGB", PICTURE.size, (shade, 0, 0)), "a")
        assert encodings(PICTURE, "c") == 1


def test_a_stored_response_keeps_its_images(server):
    parts = [{"type": "input_image", "image_url": data_url(save(PICTURE))}]
    first = server.openai.responses.create(model="smolvlm", input=user(parts), max_output_tokens=2)
    second = server.openai.responses.create(input="More", previous_response_id=first.id, max_output_tokens=2)
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 16 > 16


def turned(format, **options):
    exif = Image.Exif()
    exif[0x0112] = 6
    return save(PICTURE.transpose(Image.Transpose.ROTATE_90), format, exif=exif, **options), PICTURE


def see_through():
    image = PICTURE.copy()
    image.putalpha(PICTURE.getchannel(0))
    return save(image), Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def as_opened(data):
    return data, Image.open(io.BytesIO(data)).convert("RGB")


def flat(mode):
    """JPEG decoders differ in the last bit, except on a plain colour."""
    return as_opened(save(Image.new("RGB", (16, 16), (255, 0, 0)).convert(mode), "JPEG", quality=100))


SAME = {
    "PNG with EXIF": turned("PNG"),
    "WebP with EXIF": turned("WEBP", lossless=True),
    "transparency": see_through(),
    "transparent GIF": (save(Image.new("P", (9, 9)), "GIF", transparency=0), Image.new("RGB", (9, 9), "white")),
    "greyscale": as_opened(save(PICTURE.convert("L"))),
    "16 bits": (save(Image.new("I;16", (9, 9), 0x8080)), Image.new("RGB", (9, 9), (128, 128, 128))),
    "animation": as_opened(save(PICTURE, "GIF", save_all=True, append_images=[PICTURE.rotate(180)])),
    "grey JPEG": flat("L"),
    "CMYK JPEG": flat("CMYK"),
}


@pytest.mark.parametrize("case", SAME)
def test_an_image_is_what_a_viewer_shows_whatever_its_stated_type(server, case):
    data, shown = SAME[case]
    assert scores(server, data_url(data, "image/tiff")) == scores(server, shown)


def test_a_photo_is_turned_upright(server):
    data, upright = turned("JPEG", quality=100, subsampling=0)
    assert scores(server, data) == pytest.approx(scores(server, upright), abs=0.05)


def claiming(side):
    """A PNG whose header gives it another size."""
    png = save(PICTURE)
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


def test_images_are_not_counted_without_end(server):
    body = {"model": "inkling", "messages": user([Chat(server).image(data_url(claiming(8000)))] * 256)}
    error = server.http.post("/v1/tokenize", json=body).json()["error"]
    assert error["code"] == "context_length_exceeded" and "its images alone" in error["message"]


def test_bad_images_are_refused(server):
    png = save(PICTURE)
    assert "9000 by 9000 pixels" in refusal(server, claiming(9000))
    assert "content[0] is damaged" in refusal(server, png[:-99])
    assert "content[0] is damaged" in refusal(server, save(pattern(99, 99), "JPEG")[:-999])
    assert "not a PNG, JPEG, WebP or GIF" in refusal(server, save(PICTURE, "BMP"))
    assert "not valid base64" in refusal(server, "data:image/png;base64,a")
    response = server.post(messages=[{"role": "system", "content": [Chat(server).image(data_url(png))]}])
    assert response.status_code == 400 and "is not text" in response.text


def test_an_image_is_not_decoded_for_a_request_that_cannot_run(tmp_path):
    card = f'source = "{FIXTURES}/vision/smolvlm"\nprice = {{ input = 1, output = 1 }}'
    with Server(tmp_path, *write_cards(tmp_path, {"priced": card}), "--kv-cache", "8MiB") as server:
        damaged, customer = save(PICTURE)[:-99], server.customer("one", "--credit", "1")
        assert "prompt is too long" in customer.ask(**asking(damaged, "7" * 3000)).text
        assert server.customer("poor").ask(**asking(damaged)).json()["error"]["type"] == "insufficient_quota"
        assert "is damaged" in customer.ask(**asking(damaged)).text
        usage = customer.usage()
        assert usage["requests"] == [] and float(usage["balance"]["reserved"]) == 0


def test_slow_images_hold_up_no_other_large_body(server):
    release, padding = threading.Event(), {"padding": "a" * (9 << 20)}
    with Site(lambda _: release.wait(60) and (200, save(PICTURE))) as site, ThreadPoolExecutor() as pool:
        slow = [pool.submit(server.customer(name).ask, **asking(site.url), **padding) for name in ("slow", "slower")]
        eventually(lambda: len(site.requests) == 2)
        server.chat(**padding)
        release.set()
        assert [request.result().status_code for request in slow] == [200, 200]


def test_images_by_url(server):
    def answer(request):
        _, kind, rest = request.path.split("/", 2)
        if kind == "hops":
            return (302, b"", ("Location", f"/hops/{int(rest) - 1}")) if int(rest) else (200, save(PICTURE))
        if kind == "large":
            return 200, bytes(int(rest) << 20)
        return {"to": (307, b"", ("Location", rest)), "gone": (404, b"")}[kind]

    with Site(answer) as site, Site(answer, "127.0.0.2") as barred:
        for url in f"{site.url}/hops/3", f"{site.url.replace('127.0.0.1', 'localhost')}/hops/0":
            assert scores(server, url) == scores(server, PICTURE)
        assert "redirects more than 3" in refusal(server, f"{site.url}/hops/4")
        assert "larger than 20 MiB" in refusal(server, f"{site.url}/large/21")
        assert "more than 32 MiB" in server.post(messages=user([Chat(server).image(f"{site.url}/large/17")] * 2)).text
        assert "404" in refusal(server, f"{site.url}/gone/")
        assert "not an http" in refusal(server, (FIXTURES / "documents/report.pdf").as_uri())
        for url in barred.url, barred.url.replace("127.0.0.2", "0x7f000002"), f"{site.url}/to/{barred.url}":
            assert "not public" in refusal(server, f"{url}/hops/0")
        assert not barred.requests


def test_by_default_no_name_leads_to_a_private_address(smolvlm):
    with Site(lambda _: (200, save(PICTURE))) as site:
        assert "not public" in refusal(smolvlm, site.url.replace("127.0.0.1", "localhost"))
        assert "not public" in refusal(smolvlm, site.url) and not site.requests


@pytest.mark.parametrize("expected", json.loads((FIXTURES / "smolvlm.json").read_text()), ids=lambda e: str(e["size"]))
def test_the_real_model_agrees_with_transformers(smolvlm, expected):
    image = pattern(*expected["size"])
    tokens = smolvlm.http.post("/v1/tokenize", json=asking(image)).json()["tokens"]
    assert (len(tokens), zlib.crc32(json.dumps(tokens).encode())) == (expected["count"], expected["checksum"])
    # Each 64 tokens take a second or more.
    if len(tokens) < 400 or "TALLOW_TEST_SMOLVLM" in os.environ:
        found = {candidate["token"]: candidate["logprob"] for candidate in top(smolvlm, image)}
        assert found == pytest.approx(expected["logprobs"], abs=0.02)


def test_the_real_model_tells_red_from_blue(smolvlm):
    for colour in "red", "blue":
        image = Image.new("RGB", (200, 50), colour)
        assert colour in smolvlm.text(**asking(image, "What color is this image?", max_tokens=16)).lower()
