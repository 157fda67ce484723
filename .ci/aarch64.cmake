# Cross-compiles for a board, whose glibc may be as old as Debian 11's 2.31.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_C_FLAGS_INIT "-include \"${CMAKE_CURRENT_LIST_DIR}/old-glibc.h\"")
# Until 2.34, the functions that the header names are in these two libraries.
set(CMAKE_SHARED_LINKER_FLAGS_INIT "-Wl,--no-as-needed -l:libpthread.so.0 -l:libdl.so.2")
