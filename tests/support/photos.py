"""Real photographs, from those that scikit-image ships."""

from PIL import Image
from skimage import data

CAPTIONS = {
    "astronaut": "an astronaut in an orange suit",
    "chelsea": "a tabby cat, close up",
    "coffee": "a cup of coffee on a red saucer",
    "rocket": "a rocket on its pad at dusk",
}


def write_photos(folder, captions=CAPTIONS):
    folder.mkdir(parents=True, exist_ok=True)
    for name, caption in captions.items():
        Image.fromarray(getattr(data, name)()).save(folder / f"{name}.jpg", quality=92)
        (folder / f"{name}.txt").write_text(caption)
    return folder
