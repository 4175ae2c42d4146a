"""The one reader of prompts and conversations, which every command uses.

Data sets store conversations in many file formats and under many field names. Reading takes two
steps, so that any file format can hold any form of record:

1. `rows.py` reads a file, a folder or a Hub data set as plain rows. `cells.py` helps it with lists
   that are stored in a table's cells.
2. `schema.py` validates a row as a `Conversation`, whose messages are in OpenAI's form. `media.py`
   refuses the videos and other media that the target would silently miss. `image_parts.py` finds a
   row's images, and `images.py` reads their pixels.

`script.py` holds the user's side of a conversation, for the target to answer. `audio.py` reads the
recordings that a speech model takes in place of a prompt.
"""
