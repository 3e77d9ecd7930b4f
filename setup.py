import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent

# LAVIS holds transformers back, and the tokenizers release that it needs has no wheel for Python 3.12.
LAVIS_STACK = [
    "salesforce-lavis==1.0.2",
    "transformers>=4.26.1,<4.27",
    "peft>=0.13.2,<0.14",  # later ones need a newer transformers than LAVIS allows
    "numpy>=1.23,<2",  # NumPy 2 breaks the OpenCV that LAVIS pins
    "huggingface_hub>=0.25,<1",
    "torch>=2.4,<2.15",  # the timm that LAVIS pins needs torch.jit.script, which 2.16 has lost. 2.15 is untested.
]
CURRENT_STACK = [
    "transformers>=5.17,<6",
    "peft>=0.18",
    "numpy>=1.26",
    "huggingface_hub>=1",
    "torch>=2.10,<3",
    "sentencepiece>=0.2",  # with protobuf, it reads Vicuna's tokenizer, which has no tokenizer.json
    "protobuf>=4",
]
BITSANDBYTES = "bitsandbytes>=0.49"
EXTRAS = {
    "regions": ["h5py>=3.8"],
    "tables": [
        "pyarrow>=15",
        "pyarrow<21; python_version < '3.12'",  # recent ones need NumPy 2, which LAVIS cannot have
        "openpyxl>=3.1",
        "datasets>=3",
    ],
    "heic": ["pillow-heif>=0.18"],
    "wandb": ["wandb>=0.19"],
    "serve": ["fastapi>=0.115", "uvicorn>=0.30"],
    "captions": ["pycocoevalcap>=1.2"],
}

setup(
    name="lavis-cl",
    version=re.findall(r'VERSION = "(.+)"', (HERE / "lavis_cl/version.py").read_text("utf-8"))[0],
    description="Continual visual question answering for LAVIS",
    long_description=(HERE / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    license="BSD-3-Clause",
    python_requires=">=3.10",
    packages=find_packages(include=["lavis_cl", "lavis_cl.*"]),
    package_data={
        "lavis_cl": [
            "projects/*/*.yaml",
            "configs/*/*.yaml",
            "assets/tiny/*",
            "assets/tiny/t5/*",
            "assets/export/*",
            "assets/starters/*",
            "assets/*.yaml",
            "reports/*.html",
            "reports/*.yaml",
            "serving/*.html",
        ]
    },
    install_requires=[
        *(f"{package}; python_version < '3.12'" for package in LAVIS_STACK),
        *(f"{package}; python_version >= '3.12'" for package in CURRENT_STACK),
        "torchvision",
        "pydantic>=2.12,<3",
        "annotated-types",
        "typing-extensions",
        "tabulate>=0.9",
        "regex",
        "wrapt>=1.15",
        "scipy>=1.10",
        "accelerate>=0.34,<2",
        "omegaconf>=2.3,<3",
        "webdataset>=0.2.100,<2",
        "safetensors>=0.4.3,<1",
        "pillow>=10.1",
        "filelock>=3.12",
        "pyyaml>=6",
        "tqdm>=4.60",
        "chardet>=7.4",
        "matplotlib>=3.7",
        "jinja2>=3",
        "tensorboard>=2.14",
    ],
    extras_require={
        **EXTRAS,
        "test": [
            *("pytest>=8", "pytest-xdist>=3.8", "hypothesis>=6", f"{BITSANDBYTES}; python_version >= '3.12'"),
            *("openai>=1.50", "httpx", "playwright>=1.45"),  # the server's clients
            "trl>=1.20,<2; python_version >= '3.12'",  # the other side of benchmarks/speed_vlm.py
            *(package for packages in EXTRAS.values() for package in packages),
        ],
        "4bit": [BITSANDBYTES],
        "docs": ["mkdocs>=1.6,<2", "mkdocs-material>=9.5", "mkdocstrings[python]>=0.26"],
        "lint": ["ruff", "mypy", "types-PyYAML", "types-tabulate", "types-tqdm"],
    },
    entry_points={"console_scripts": ["lavis-cl = lavis_cl.cli:main"]},
)
