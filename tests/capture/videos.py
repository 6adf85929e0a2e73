"""Writing small videos with PyAV."""

import av
from PIL import Image


def write_video(path, frames, codec="mpeg4", *, display=(0, False), container_format=None, options=None, **settings):
    """`frames` are Pillow images or `av.VideoFrame`s, and `settings` are attributes of the codec context."""
    with av.open(str(path), "w", format=container_format) as container:
        stream = container.add_stream(codec, 30, options, width=frames[0].width, height=frames[0].height)
        for name, value in ({"bit_rate": 10**8, "pix_fmt": "yuv420p"} | settings).items():
            setattr(stream.codec_context, name, value)
        stream.set_display_rotation(display[0], hflip=display[1])
        container.metadata["title"] = "A cafe"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame) if isinstance(frame, Image.Image) else frame))
        container.mux(stream.encode())
    return path
