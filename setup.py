import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent

setup(
    name="lavis-cl",
    version=re.findall(r'VERSION = "(.+)"', (HERE / "lavis_cl/version.py").read_text("utf-8"))[0],
    description="Continual visual question answering for LAVIS",
    long_description=(HERE / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    license="BSD-3-Clause",
    python_requires=">=3.10,<3.12",  # the tokenizers release that LAVIS needs has no wheel for 3.12
    packages=find_packages(include=["lavis_cl", "lavis_cl.*"]),
    package_data={
        "lavis_cl": [
            "configs/*.yaml",
            "configs/*/*.yaml",
            "assets/tiny/*",
            "assets/tiny/t5/*",
            "assets/export/*",
            "reports/*.html",
        ]
    },
    install_requires=[
        "salesforce-lavis>=1.0.1,<1.1",  # its git main calls itself 1.0.1
        "torch>=2.4,<3",
        "numpy>=1.23,<2",  # NumPy 2 breaks the OpenCV that LAVIS pins
        "scipy>=1.10",
        "peft>=0.13.2,<0.14",  # later ones need a newer transformers than LAVIS allows
        "transformers>=4.26.1,<4.34",
        "huggingface_hub>=0.25,<1",
        "accelerate>=0.34,<2",
        "omegaconf>=2.3,<3",
        "webdataset>=0.2.100,<2",
        "safetensors>=0.4.3,<1",
        "pillow>=10.1",
        "filelock>=3.12",
        "pyyaml>=6",
        "tqdm>=4.60",
        "beautifulsoup4>=4.12",
        "matplotlib>=3.7",
        "jinja2>=3",
        "tensorboard>=2.14",
    ],
    extras_require={
        "test": ["pytest>=8", "pytest-xdist>=3.8", "hypothesis>=6"],
        "lint": ["ruff", "mypy", "types-PyYAML", "types-tqdm"],
    },
    entry_points={"console_scripts": ["lavis-cl = lavis_cl.cli:main"]},
)
