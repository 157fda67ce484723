cmake_minimum_required(VERSION 3.18)
project(pumice LANGUAGES C)

option(PUMICE_WERROR "Treat warnings as errors" OFF)
option(PUMICE_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

include_directories(csrc)
add_compile_definitions(_GNU_SOURCE)
# Contraction is off so that a kernel rounds the same way on every instruction set.
add_compile_options(-Wall -Wextra -Wshadow -ffp-contract=off -fno-math-errno)
if(PUMICE_WERROR)
  add_compile_options(-Werror)
endif()
if(PUMICE_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1 -O1)
  add_link_options(-fsanitize=address,undefined)
endif()

file(GLOB RUNTIME_SOURCES CONFIGURE_DEPENDS csrc/runtime/*.c)
file(GLOB KERNEL_SOURCES CONFIGURE_DEPENDS csrc/kernels/*.c csrc/emulator/*.c)

add_library(pumice SHARED ${RUNTIME_SOURCES})
target_link_libraries(pumice PRIVATE Threads::Threads m)

# Kernels are compiled once for each instruction set; the library picks one when it loads.
function(add_instruction_set name)
  string(TOUPPER ${name} upper)
  add_library(${name} OBJECT ${KERNEL_SOURCES})
  target_compile_definitions(${name} PRIVATE PM_ISA=${name} PM_${upper})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(pumice PRIVATE ${name})
endfunction()

function(add_vnni name encoding)
  add_library(${name} OBJECT csrc/kernels/dots.c)
  target_compile_definitions(${name} PRIVATE PM_ISA=${name} PM_AVX2 PM_VNNI=${encoding})
  target_compile_options(${name} PRIVATE -mavx2 -mfma -mf16c)
  target_link_libraries(pumice PRIVATE ${name})
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  # Only dots.c gains from VNNI, which has two encodings. Assemblers before 2021 lack one.
  include(CheckCSourceCompiles)
  check_c_source_compiles([[int main(void) { __asm__("{vex} vpdpbusd %ymm0, %ymm0, %ymm0"); }]] HAS_VNNI)
  if(HAS_VNNI)
    add_vnni(avxvnni vex)
    add_vnni(avx512vnni evex)
    target_compile_definitions(pumice PRIVATE PM_HAS_VNNI)
    target_compile_definitions(avx2 PRIVATE PM_HAS_VNNI)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon -march=armv8.2-a+dotprod+fp16 -mtune=cortex-a76)
endif()

# The shim is preloaded into other people's programs, which carry no sanitizer. It takes the null
# paths that the C library's headers rule out, as the kernel does. Its dlopen needs -O2 to end in a
# tail call.
add_library(pumice_shim SHARED csrc/shim/device.c csrc/shim/paths.c)
target_compile_options(pumice_shim PRIVATE -O2 -fno-sanitize=all -fno-delete-null-pointer-checks)
target_link_options(pumice_shim PRIVATE -fno-sanitize=all LINKER:-Bsymbolic-functions)
target_link_libraries(pumice_shim PRIVATE ${CMAKE_DL_LIBS})

install(TARGETS pumice pumice_shim LIBRARY DESTINATION pumice/host)
