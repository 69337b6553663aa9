"""OpenAI's routes for speech and pictures.

Their replies cross the link in events that every relay knows: `Opaque` for bytes, and `Extra` for
the JSON around them. No event holds a content type, so a worker cannot choose one.
"""

from tokenferry.dialects.dialect import Dialect
from tokenferry.dialects.media import multipart, pictures, speech, transcription
from tokenferry.dialects.openai.common import error_body

TRANSCRIPTIONS, TRANSLATIONS = (
    Dialect(name, transcription.read, transcription.TextWriter, error_body, parse=multipart.parse)
    for name in ("openai.transcriptions", "openai.translations")
)
SPEECH = Dialect("openai.speech", speech.read, speech.SpeechWriter, error_body)
IMAGES = Dialect("openai.images", pictures.read, pictures.PictureWriter, error_body)
IMAGE_EDITS = Dialect(
    "openai.image_edits",
    pictures.read_edit,
    pictures.PictureWriter,
    error_body,
    parse=multipart.parse_or_json,
)
#: Below an API's root, on a relay and on an engine alike.
PATHS = {
    TRANSCRIPTIONS: "/audio/transcriptions",
    TRANSLATIONS: "/audio/translations",
    SPEECH: "/audio/speech",
    IMAGES: "/images/generations",
    IMAGE_EDITS: "/images/edits",
}
