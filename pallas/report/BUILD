load("//tools:defs.bzl", "smalti_package")

smalti_package(
    name = "report",
    test_deps = ["//:smalti"],
    visibility = [
        "//cli:__pkg__",
        "//pallas/check:__pkg__",
        "//pallas/integration:__pkg__",
        "//pallas/profile:__pkg__",
    ],
    deps = [
        "//mosaic/ir",
        "//mosaic/layout",
    ],
)
