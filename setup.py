"""For pip versions that still need this file. colcon builds from CMakeLists.txt instead."""

from setuptools import setup

setup()
