.PHONY: lib
lib:
	@cmake -S . -B build/native -G Ninja -DPUMICE_WERROR=ON > /dev/null
	@cmake --build build/native
	@cmake --install build/native --prefix src > /dev/null
