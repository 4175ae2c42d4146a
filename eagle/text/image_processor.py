"""A target's own processor, which turns an image into placeholder tokens and into pixel values.

A chat template writes one *marker*, such as `<image>`, where a message has an image. The processor
*expands* that marker into the text of the image's placeholders, whose number depends on the image's
size. Each image is processed by itself, so that what is known of one image serves every
conversation that holds it.
"""

import hashlib
import json
import threading
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from eagle.conversations.images import MAX_IMAGES, ImageSource
from eagle.errors import BadImage, EagleError, first_line, require, some_of
from eagle.text.prompt_images import PromptImage
from eagle.text.token_prompt import TokenPrompt
from eagle.utils.records import read_config
from eagle.utils.remembering import Recent

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")

# Pixel values are large. They are kept only to get from making a prompt to encoding its images.
_KEPT_PIXEL_VALUES = 4
_KEPT_LAYOUTS = 1024
_BLANK_IMAGE_SIZE = (224, 224)


class _Layout(NamedTuple):
    """What a processor writes into a prompt for an image. It depends only on the image's size."""

    marker: str
    expansion: str
    span: tuple[int, ...]
    """The ids of the expansion, from its first placeholder to its last."""
    grid: tuple[int, ...]


class ImageProcessor:
    """Wraps transformers' processor, which is loaded when the first image arrives."""

    def __init__(self, folder: Path, name: str, options: dict[str, Any], vocab_size: int) -> None:
        """Use the processor in `folder`. `options` is the value of --processor-kwargs."""
        self._folder = folder
        self._name = name
        self.options = options
        self._vocab_size = vocab_size
        # A server makes prompts on several threads, and a tokenizer serves one at a time.
        self._lock = threading.RLock()
        self._layouts = Recent[tuple[object, ...], _Layout](_KEPT_LAYOUTS)
        self._pixel_values = Recent[str, Any](_KEPT_PIXEL_VALUES)
        if options:
            self._check_options()

    @property
    def chat_template(self) -> str | None:
        """The chat template that is stored for the processor alone, if there is one."""
        path = self._folder / "chat_template.json"
        return read_config(path).get("chat_template") if path.exists() else None

    def expand(self, text: str, sources: Sequence[ImageSource]) -> str:
        """Replace each marker in a rendered conversation by the placeholders of its image."""
        require(
            len(sources) <= MAX_IMAGES,
            f"the conversation has {len(sources)} images, but the limit is {MAX_IMAGES}",
        )
        layouts = [self._layout_of(source) for source in sources]
        first_text, *later_texts = text.split(layouts[0].marker)
        require(
            len(later_texts) == len(layouts),
            f"the chat template of {self._name} shows {len(later_texts)} images, but the "
            f"conversation has {len(layouts)}; put every image into a user's message, and use the "
            "model's own template",
        )
        pieces = [first_text]
        for layout, later_text in zip(layouts, later_texts, strict=True):
            pieces += [layout.expansion, later_text]
        return "".join(pieces)

    def prompt(self, ids: list[int], sources: Sequence[ImageSource]) -> TokenPrompt:
        """Find each image's span in the ids of an expanded text, whose end may be cut off."""
        images: list[PromptImage] = []
        for source in sources:
            source = source.pinned()
            source.pixels()  # A damaged image is refused now, and not while other requests run.
            layout = self._layout_of(source)
            placeholder = layout.span[0]
            searched_from = images[-1].stop if images else 0
            if placeholder not in ids[searched_from:]:
                break

            start = ids.index(placeholder, searched_from)
            found = tuple(ids[start : start + len(layout.span)])
            require(
                found == layout.span[: len(found)],
                f"the tokens of {source.name} in the prompt differ from those that the processor "
                f"of {self._name} writes",
            )
            images.append(
                PromptImage(source, self._digest_of(source), layout.span, layout.grid, start)
            )

        # Gemma 3's placeholder may lie beyond the embedding table. Like transformers, we put 0 in
        # its place. `PromptImage.tokens` keeps the true ids.
        if images and images[0].placeholder >= self._vocab_size:
            ids = [0 if token == images[0].placeholder else token for token in ids]
        return TokenPrompt(ids, images=tuple(images))

    def tensors_of(self, image: PromptImage) -> Any:
        """Return the processor's tensors for one image, such as its `pixel_values`."""
        inputs = self._pixel_values.pop(image.digest)
        if inputs is None:
            inputs = self.process([image.source])
        layout = self._layout_in(inputs)
        require(
            (layout.span, layout.grid) == (image.tokens, image.grid),
            f"the processor of {self._name} gives images of one size different numbers of tokens, "
            "which is not supported",
        )
        return inputs

    def model_inputs(self, prompt: TokenPrompt) -> dict[str, Any]:
        """Return what transformers' own `generate` takes for a prompt with images."""
        inputs = dict(self.process([image.source for image in prompt.images]))
        ids = list(prompt.tokens)
        is_placeholder = [0] * len(ids)
        for image in prompt.images:
            ids[image.start : image.stop] = image.tokens
            is_placeholder[image.start : image.stop] = [
                int(token == image.placeholder) for token in image.tokens
            ]

        # The processor has seen only the images, so its values for each token are replaced.
        like = inputs["input_ids"]
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = like.new_tensor([is_placeholder])
        inputs["input_ids"] = like.new_tensor([ids])
        inputs["attention_mask"] = like.new_ones(1, len(ids))
        return inputs

    def process(
        self, sources: Sequence[ImageSource], text_around: tuple[str, str] = ("", "")
    ) -> Any:
        """Run the processor on some images, with a text before them and a text after them."""
        before, after = text_around
        pixels = [source.pixels() for source in sources]
        name = some_of(source.name for source in sources)
        with self._lock:
            processor = self._processor
            try:
                return processor(
                    text=[before + str(processor.image_token) * len(sources) + after],
                    images=[pixels],
                    add_special_tokens=False,
                    return_tensors="pt",
                    return_text_replacement_offsets=True,
                    **self.options,
                )
            except MemoryError:
                raise
            except Exception as error:  # transformers' validators have no narrower base class.
                message = f"the processor of {self._name} refuses {name}: {first_line(error)}"
                raise BadImage(message) from None

    def _check_options(self) -> None:
        """Try the options on a blank image, so that their faults are not blamed on a real one."""
        from PIL import Image

        blank = ImageSource(Image.new("RGB", _BLANK_IMAGE_SIZE), "these --processor-kwargs")
        self.process([blank])

    def _layout_of(self, source: ImageSource) -> _Layout:
        """Return an image's layout. The processor runs only for a size that it has not seen."""
        geometry = source.geometry()
        layout = self._layouts.get(geometry)
        if layout is None:
            source = source.pinned()
            inputs = self.process([source])
            layout = self._layout_in(inputs)
            self._pixel_values[self._digest_of(source)] = inputs
            self._layouts[geometry] = layout
        return layout

    def _layout_in(self, inputs: Any) -> _Layout:
        """Read the layout from what the processor returned for a marker alone."""
        ids = inputs["input_ids"][0].tolist()
        # `image_token_ids` may also list the tokens that open and close an image. The placeholder
        # is the one that occurs most often.
        placeholder = max(self._processor.image_token_ids, key=ids.count, default=None)
        replacements = inputs.get("text_replacement_offsets", [[]])[0]
        require(
            len(replacements) == 1 and placeholder in ids,
            f"the processor of {self._name} does not put placeholders for an image into the "
            "prompt, so its images are not supported",
        )
        (replacement,) = replacements
        start = ids.index(placeholder)
        stop = len(ids) - ids[::-1].index(placeholder)
        grid = inputs["image_grid_thw"][0].tolist() if "image_grid_thw" in inputs else []
        return _Layout(
            replacement["text"], replacement["replacement"], tuple(ids[start:stop]), tuple(grid)
        )

    def _digest_of(self, source: ImageSource) -> str:
        """Hash a pinned image together with all that decides its pixel values."""
        return hashlib.sha256(f"{source.recorded_digest} {self._settings}".encode()).hexdigest()

    @cached_property
    def _settings(self) -> str:
        """The processor's class, its stored settings and the user's options, as one text."""
        kind = type(self._processor.image_processor).__name__
        return json.dumps([kind, self._stored_configs, self.options], sort_keys=True)

    @cached_property
    def _stored_configs(self) -> list[dict[str, Any]]:
        paths = [self._folder / name for name in PROCESSOR_FILES]
        return [read_config(path) for path in paths if path.exists()]

    @cached_property
    def _processor(self) -> Any:
        try:
            processor = _load_for_images(self._folder, self._stored_configs)
        except Exception as error:  # Each of the processor's parts has its own errors.
            cause = " ".join(str(error).split())
            raise EagleError(f"cannot load the image processor of {self._name}: {cause}") from None
        require(
            getattr(processor, "image_token", None),
            f"the processor of {self._name} has no token for images, so they are not supported",
        )

        # transformers would ignore a misspelled option, with only a warning.
        known = processor.image_processor.valid_kwargs.__annotations__.keys()
        unknown = self.options.keys() - known
        require(
            not unknown,
            f"--processor-kwargs has {some_of(unknown)}, but the image processor of {self._name} "
            f"takes only {some_of(known, limit=len(known))}",
        )
        return processor


def _load_for_images(folder: Path, configs: Sequence[dict[str, Any]]) -> Any:
    """Load the processor that `AutoProcessor` would, but without its parts for video and sound.

    The part for video cannot be imported without torchvision, which images do not need.
    """
    import transformers

    stated_names = [config["processor_class"] for config in configs if "processor_class" in config]
    if stated_names:
        processor_class = getattr(transformers, stated_names[0], None)
    else:
        model_config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        processor_class = transformers.PROCESSOR_MAPPING[type(model_config)]
    require(processor_class, f"transformers does not know the class {some_of(stated_names)}")

    class ForImages(processor_class):  # type: ignore[misc, valid-type]
        def check_argument_for_proper_class(self, name: str, argument: object) -> None:
            """Accept the empty dicts that stand in for the parts that are left out."""

    unused_parts = set(ForImages.get_attributes()) - {"image_processor", "tokenizer"}
    stand_ins: dict[str, Any] = {name: {} for name in unused_parts}
    return ForImages.from_pretrained(folder, trust_remote_code=False, **stand_ins)
