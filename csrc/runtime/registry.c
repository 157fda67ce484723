/* Lists the kernels for Python, and names the best instruction set that this CPU runs. */
#include "pumice.h"

#ifdef __aarch64__
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

int64_t pm_vnni;

#ifdef PM_HAS_VNNI
#include <cpuid.h>

/* Older compilers have no name for AVX-VNNI, which is bit 4 of EAX in CPUID's leaf 7.1. */
__attribute__((constructor)) static void find_vnni(void) {
    unsigned a, b, c, d;
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512vl"))
        pm_vnni = PM_AVX512_VNNI;
    if (__get_cpuid_count(7, 1, &a, &b, &c, &d) && a & 1 << 4) pm_vnni = PM_AVX_VNNI;
}
#endif

extern const pm_kernel *const __start_pm_kernels[], *const __stop_pm_kernels[];

PM_EXPORT const pm_kernel *pm_kernel_at(int64_t index) {
    return index < __stop_pm_kernels - __start_pm_kernels ? __start_pm_kernels[index] : NULL;
}

PM_EXPORT const char *pm_instruction_set(void) {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return "avx2";
#elif defined(__aarch64__)
    const unsigned long needed = HWCAP_ASIMDDP | HWCAP_ASIMDHP;
    if ((getauxval(AT_HWCAP) & needed) == needed) return "neon";
#endif
    return "portable";
}
