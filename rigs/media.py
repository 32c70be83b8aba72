import base64
import io
import threading

import numpy as np
from PIL import Image

from rigs.tiers import TierProbe

IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"
TEMPLATE = (
    "{% for message in messages %}{% for part in message['content'] %}"
    "{% if part['type'] == 'text' %}{{ part['text'] }}{% else %}" + IMAGE + "{% endif %}{% endfor %}{% endfor %}"
)


def pixels(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, shape or (128, 128, 3), np.uint8)


def image(seed, *shape):
    return Image.fromarray(pixels(seed, *shape))


def video(seed):
    about = dict(fps=2.0, duration=2.0, total_num_frames=4, frames_indices=[0, 1, 2, 3], do_sample_frames=False)
    return pixels(seed, 4, 64, 64, 3), about | dict(video_backend="opencv")


def sound(seed, seconds=2):
    return np.random.default_rng(seed).uniform(-0.5, 0.5, 16000 * seconds).astype(np.float32), 16000


def prompt(text, *images, **fields):
    return {"prompt": text + IMAGE * len(images) + "What is it?", "multi_modal_data": {"image": list(images)}, **fields}


def as_url(picture, form="PNG", **options):
    picture.save(file := io.BytesIO(), form, **options)
    return f"data:image/{form.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def as_users_send_them():
    """No two may share an entry unless they look the same to the model."""
    turned = Image.Exif()
    turned[0x0112] = 6
    tall = image(1, 128, 64, 3)
    return {
        "png": as_url(tall),
        "jpeg": as_url(tall, "JPEG"),
        "exif-rotated": as_url(tall, "JPEG", exif=turned),
        "the same pixels in another shape": as_url(Image.fromarray(pixels(1, 128, 64, 3).reshape(64, 128, 3))),
        "rgba": as_url(image(2, 64, 64, 4)),
        "greyscale": as_url(image(3, 64, 64)),
    }


def chat(text, url):
    return [
        {"role": "user", "content": [{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": url}}]}
    ]


class VisionProbe(TierProbe):
    def num_encoded(self):
        """Images and videos that have gone through the encoder since the first call."""
        if not hasattr(self, "_num_encoded"):
            model, self._num_encoded = self.model_runner.get_model(), 0
            embed = model.embed_multimodal

            def counting(**inputs):
                outputs = embed(**inputs)
                self._num_encoded += len(outputs)
                return outputs

            model.embed_multimodal = counting
        return self._num_encoded

    def held_outputs(self):
        """The identifiers of the encoder's outputs on the device, and on the host."""
        on_device, on_host = self.model_runner.encoder_cache, self.model_runner.host_encoder_cache.outputs._items
        on_device = on_device if isinstance(on_device, dict) else on_device.encoder_outputs
        return sorted(on_device), sorted(name.identifier for name in on_host)

    def lose_outputs_on_rank(self, rank):
        if self.rank == rank:
            self.model_runner.host_encoder_cache.outputs.clear()


def finish_writes():
    """Those of this process's shared processor caches."""
    for thread in threading.enumerate():
        if thread.name == "media-write":
            thread.join()
