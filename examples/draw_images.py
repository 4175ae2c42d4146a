"""Draw a folder of charts, documents and shapes, with questions about each image.

The folder's `questions.jsonl` serves both as prompts for `eagle distill` and as a question file for
`eagle eval`. For held-out images, use another seed and other photographs.
"""

import io
import json
import sys
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Annotated

from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont
from tyro.conf import arg

from eagle.cli.running import as_main, parse
from eagle.errors import import_extra, require, some_of
from eagle.utils.files import atomic_folder

# scikit-image ships these photographs. Each has its author and its licence here.
PHOTOGRAPHS = {
    "astronaut": "NASA, public domain",
    "brick": "CC0Textures, CC0",
    "camera": "Lav Varshney, CC0",
    "cat": "Stefan van der Walt, CC0",
    "clock": "Stefan van der Walt, public domain",
    "coffee": "Rachel Michetti, CC0",
    "grass": "linolafett, CC0",
    "gravel": "CC0Textures, CC0",
    "hubble_deep_field": "NASA, public domain",
    "retina": "Mikael Häggström, CC0",
    "rocket": "SpaceX, public domain",
}
FIRST_QUESTIONS = (
    "Describe this image.",
    "Describe this image in detail.",
    "Can you describe this image?",
    "What is shown here? Explain it in detail.",
    "Write a detailed description of this picture.",
    "Describe the image for someone who cannot see it.",
    "Give a thorough account of what this image contains.",
)
SECOND_QUESTIONS = (
    "Summarize this image in a few sentences.",
    "Describe the colours and the layout in detail.",
    "What could this image be used for? Explain why.",
    "Now describe the image again, in other words.",
    "What stands out in this image, and why?",
    "Write a short paragraph about this image.",
)

SUBJECTS = ("Sales", "Rainfall", "Visitors", "Exports", "Profit", "Energy use", "Prices", "Votes")
LABELS = {
    "month": ("January", "February", "March", "April", "May", "June"),
    "year": ("2015", "2016", "2017", "2018", "2019", "2020"),
    "country": ("Brazil", "Canada", "Egypt", "France", "India", "Japan"),
    "city": ("Berlin", "Chicago", "Lima", "Nairobi", "Oslo", "Seoul"),
    "product": ("Apples", "Bread", "Coffee", "Milk", "Rice", "Tea"),
    "team": ("Design", "Finance", "Legal", "Research", "Sales", "Support"),
}
EVENTS = ("concert", "book fair", "meeting", "workshop", "market", "lecture", "race", "exhibition")
PLACES = ("library", "town hall", "main square", "school", "harbour", "museum", "park", "station")
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
REMARKS = (
    "Everyone is welcome.",
    "Please arrive ten minutes early.",
    "Tickets are sold at the door.",
    "Food and drinks will be served.",
    "Children must come with an adult.",
    "The road will be closed all day.",
    "Seats are limited, so book soon.",
    "Ask at the front desk for details.",
)
COLOURS = ("red", "green", "blue", "orange", "purple", "brown", "teal", "gray")
BACKGROUNDS = ("white", "ivory", "lightblue", "lightyellow", "lavender", "mistyrose")
SIZE = (640, 480)


@dataclass(frozen=True)
class Options:
    """Draw images, and write two questions about each. A seed fixes them.

    Example:
      python examples/draw_images.py -o images --count 100 --photographs astronaut coffee
    """

    output: Annotated[Path, arg(aliases=["-o"])]
    """The folder to create."""
    count: int = 100
    """The number of images."""
    seed: int = 0
    """Another seed gives other images."""
    photographs: tuple[str, ...] = ()
    """Names of scikit-image's photographs. Every fourth image is then a random crop of one."""


def random_table(random: Random) -> tuple[str, dict[str, int]]:
    """Return a title, such as "Sales by city", and a number for each of a few labels."""
    grouping = random.choice(list(LABELS))
    labels = LABELS[grouping][: random.randint(3, 6)]
    title = f"{random.choice(SUBJECTS)} by {grouping}"
    return title, {label: random.randint(5, 99) for label in labels}


def draw_chart(random: Random) -> Image.Image:
    title, table = random_table(random)
    labels = list(table)
    values = list(table.values())
    colour = random.choice(COLOURS)

    figure = Figure(layout="tight")
    axes = figure.add_subplot(title=title)
    match random.choice(("columns", "bars", "line", "pie")):
        case "columns":
            axes.bar_label(axes.bar(labels, values, color=colour))
        case "bars":
            axes.bar_label(axes.barh(labels, values, color=colour))
        case "line":
            axes.plot(labels, values, color=colour, marker="o")
        case "pie":
            axes.pie(values, labels=labels, autopct="%.0f%%")

    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=100)
    return Image.open(file).convert("RGB")


def draw_document(random: Random) -> Image.Image:
    """Draw a page that holds either a table or a notice."""
    if random.random() < 0.5:
        title, table = random_table(random)
        lines = [f"{label}: {value}" for label, value in table.items()]
    else:
        event = random.choice(EVENTS)
        title = event.title()
        invitation = (
            f"The {event} takes place at the {random.choice(PLACES)} on {random.choice(DAYS)}, "
            f"at {random.randint(8, 20)}:00."
        )
        lines = textwrap.wrap(" ".join([invitation, *random.sample(REMARKS, 3)]), width=40)

    page = Image.new("RGB", SIZE, random.choice(BACKGROUNDS))
    pen = ImageDraw.Draw(page)
    pen.text((40, 30), title, random.choice(COLOURS), ImageFont.load_default(44))
    pen.text((40, 120), "\n".join(lines), "black", ImageFont.load_default(28), spacing=16)
    return page


def draw_shapes(random: Random) -> Image.Image:
    image = Image.new("RGB", SIZE, random.choice(BACKGROUNDS))
    pen = ImageDraw.Draw(image)
    for _ in range(random.randint(2, 5)):
        radius = random.randint(40, 100)
        centre = [random.randint(radius, side - radius) for side in SIZE]
        colour = random.choice(COLOURS)
        if random.random() < 0.3:
            pen.circle(centre, radius, colour)
        else:
            pen.regular_polygon((*centre, radius), n_sides=random.randint(3, 6), fill=colour)
    return image


def crop_photograph(random: Random, names: Sequence[str]) -> Image.Image:
    read = getattr(import_extra("skimage.data", "dev"), random.choice(names))
    photograph = Image.fromarray(read())
    width, height = (int(side * random.uniform(0.6, 1)) for side in photograph.size)
    left = random.randint(0, photograph.width - width)
    top = random.randint(0, photograph.height - height)
    return photograph.crop((left, top, left + width, top + height))


def write_folder(folder: Path, options: Options) -> None:
    kinds: dict[str, Callable[[Random], Image.Image]] = {
        "chart": draw_chart,
        "document": draw_document,
        "shapes": draw_shapes,
    }
    if options.photographs:
        kinds["photograph"] = lambda random: crop_photograph(random, options.photographs)
        credits = [f"{name}: {PHOTOGRAPHS[name]}\n" for name in options.photographs]
        (folder / "CREDITS").write_text("".join(credits), encoding="utf-8")

    random = Random(options.seed)
    lines = []
    for number in range(options.count):
        category = list(kinds)[number % len(kinds)]
        name = f"{number:05}.png"
        kinds[category](random).save(folder / name)
        turns = [random.choice(FIRST_QUESTIONS), random.choice(SECOND_QUESTIONS)]
        lines.append(json.dumps({"image": name, "category": category, "turns": turns}) + "\n")
    (folder / "questions.jsonl").write_text("".join(lines))


def command(arguments: Sequence[str], program: str) -> None:
    """Parse the command line, and write the folder."""
    options = parse(Options, arguments, program)
    require(not options.output.exists(), f"{options.output} exists; choose another --output")
    require(options.count > 0, "--count must be 1 or more")
    unknown = set(options.photographs) - PHOTOGRAPHS.keys()
    require(
        not unknown, f"--photographs has {some_of(unknown)}; choose from {', '.join(PHOTOGRAPHS)}"
    )

    with atomic_folder(options.output) as scratch:
        write_folder(scratch, options)


main = as_main(command, "draw_images.py")

if __name__ == "__main__":
    sys.exit(main())
