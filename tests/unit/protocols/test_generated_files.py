"""Tests of `ChatResult.files`."""

import base64
import io
import wave

import pytest

from sse_chat import GeneratedFile, providers
from sse_chat.testing import Cut

from ...support.calls import FAST_RETRY, NO_RETRY, STOP_EVENTS, build_raw_reply, encode_chunk, encode_event, run_stream
from ...support.protocols import encode_gemini_chunk


def encode_base64(content):
    return base64.b64encode(content).decode()


JPEG_DATA = encode_base64(b"\xff\xd8\xff\xe0" + bytes(200))
JPEG_FILE = GeneratedFile("image/jpeg", f"data:image/jpeg;base64,{JPEG_DATA}")


def build_image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def build_inline_part(media_type, data, **fields):
    return {"inlineData": {"mimeType": media_type, "data": data}, **fields}


def build_json_reply(payload):
    return build_raw_reply(encode_event(payload).removeprefix("data: "), headers={"Content-Type": "application/json"})


def stream_files(serve, provider_class, body):
    result, error = run_stream(serve(build_raw_reply(body)).provider(provider_class))
    assert error is None
    return result.files


@pytest.mark.parametrize(
    ("provider_class", "payload"),
    [
        (providers.OpenRouter, {"choices": [{"message": {"images": [build_image_part(JPEG_FILE.url)]}}]}),
        (providers.OpenRouter, {"choices": [{"message": {"content": [build_image_part(JPEG_FILE.url)]}}]}),
        (
            providers.OpenAIResponses,
            {"status": "completed", "output": [{"type": "image_generation_call", "result": JPEG_DATA}]},
        ),
        (
            providers.GeminiNative,
            {"candidates": [{"content": {"parts": [build_inline_part("image/png", JPEG_DATA)]}}]},
        ),
        (providers.Ollama, {"message": {"images": [JPEG_DATA]}, "done": True, "done_reason": "stop"}),
        (
            providers.Bedrock,
            {
                "output": {"message": {"content": [{"image": {"format": "jpeg", "source": {"bytes": JPEG_DATA}}}]}},
                "stopReason": "end_turn",
            },
        ),
    ],
)
def test_image_in_any_protocol_becomes_file_with_detected_type(serve, provider_class, payload):
    result = serve(build_json_reply(payload)).provider(provider_class).chat("hi")
    assert result.files == (JPEG_FILE,)
    assert len(result.extra["images"]) == 1


@pytest.mark.parametrize(
    ("url", "expected_type"),
    [
        ("https://files.invalid/a.webp?name=b.png", "image/webp"),
        ("http://files.invalid/image.html", "image/*"),
        ("data:image/svg+xml;charset=utf-8,<svg/>", "image/svg+xml"),
        ("javascript:alert(1)", None),
        ("file:///a.png", None),
        ("//files.invalid/a.png", None),
        ("https://[", None),
        ("data:image/png;base64,", None),
        (None, None),
    ],
)
def test_image_url_becomes_file_only_with_supported_scheme(serve, url, expected_type):
    files = stream_files(serve, providers.OpenRouter, encode_chunk(images=[build_image_part(url)]) + STOP_EVENTS)
    assert files == ((GeneratedFile(expected_type, url),) if expected_type else ())


def test_file_url_with_api_key_is_redacted(serve):
    body = encode_chunk(images=[build_image_part("https://files.invalid/a.png?key=sk-fake-key")]) + STOP_EVENTS
    (file,) = stream_files(serve, providers.OpenRouter, body)
    assert "sk-fake-key" not in file.url


def test_code_interpreter_image_becomes_file(serve):
    outputs = [{"type": "logs", "logs": "ok"}, {"type": "image", "url": JPEG_FILE.url}]
    payload = {"status": "completed", "output": [{"type": "code_interpreter_call", "outputs": outputs}]}
    assert serve(build_json_reply(payload)).provider(providers.OpenAIResponses).chat("hi").files == (JPEG_FILE,)


def test_gemini_non_image_parts_become_files_except_drafts(serve):
    body = encode_gemini_chunk(
        build_inline_part("text/csv", "AAAA", thought=True),
        build_inline_part("image/jpeg", JPEG_DATA, thought=True),
        build_inline_part("text/csv", "YSxi"),
        {"fileData": {"mimeType": "video/mp4", "fileUri": "https://files.invalid/1"}},
        {"fileData": {"mimeType": "video/mp4", "fileUri": "gs://bucket/1"}},
        finishReason="STOP",
    )
    assert stream_files(serve, providers.GeminiNative, body) == (
        GeneratedFile("text/csv", "data:text/csv;base64,YSxi"),
        GeneratedFile("video/mp4", "https://files.invalid/1"),
    )


def test_gemini_pcm_fragments_become_one_wav_file(serve):
    chunks = [
        encode_gemini_chunk(build_inline_part("audio/L16;codec=pcm;rate=24000", encode_base64(samples)))
        for samples in (b"abcd", b"ef")
    ]
    (file,) = stream_files(serve, providers.GeminiNative, "".join(chunks) + encode_gemini_chunk(finishReason="STOP"))
    assert file.media_type == "audio/wav"
    with wave.open(io.BytesIO(base64.b64decode(file.url.removeprefix("data:audio/wav;base64,")))) as reader:
        assert reader.getparams()[:4] == (1, 2, 24000, 3)
        assert reader.readframes(3) == b"abcdef"


@pytest.mark.parametrize(
    ("signature", "expected_type"),
    [(b"RIFF\n\0\0\0WAVE", "audio/wav"), (b"ID3\4", "audio/mpeg"), (b"OggS", "audio/ogg"), (b"\xff\xff\0\0", None)],
)
def test_completions_audio_becomes_file_only_with_known_format(serve, signature, expected_type):
    fragments = [{"transcript": "Hi"}, {"data": encode_base64(signature)}, {"data": encode_base64(b"rest")}]
    files = stream_files(serve, providers.OpenAI, "".join(encode_chunk(audio=item) for item in fragments) + STOP_EVENTS)
    expected_url = f"data:{expected_type};base64,{encode_base64(signature + b'rest')}"
    assert files == ((GeneratedFile(expected_type, expected_url),) if expected_type else ())


def test_interrupted_response_retains_files_in_partial_and_continued_result(serve):
    interrupted_reply = build_raw_reply(encode_chunk("a", images=[build_image_part(JPEG_FILE.url)]), Cut())
    partial_result, error = run_stream(serve(interrupted_reply).provider(retry=NO_RETRY))
    assert error is not None
    assert partial_result.files == (JPEG_FILE,)

    second_file = GeneratedFile("image/png", "https://files.invalid/b.png")
    continuation_reply = build_raw_reply(encode_chunk("b", images=[build_image_part(second_file.url)]), STOP_EVENTS)
    provider = serve(interrupted_reply, continuation_reply).provider(retry=FAST_RETRY)
    result, _ = run_stream(provider, continue_on_cut=True)
    assert result.files == (JPEG_FILE, second_file)
