"""What differs between Linux and macOS. The C++ half is runtime/system.h."""
