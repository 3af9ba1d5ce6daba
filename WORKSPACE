# The name makes the runfiles root importable as the package `smalti`.
workspace(name = "smalti")

load("//tools:repositories.bzl", "smalti_repositories")

smalti_repositories()

register_toolchains("@python//:toolchain")
