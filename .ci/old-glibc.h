/* Binds functions to their first version on aarch64. glibc 2.32 and 2.34 moved them into libc under
 * new versions, with the same behaviour, and a library that asks for those won't load on Debian 11.
 * If `make wheel-arm` gives a tag past manylinux_2_31, `objdump -T` names the function to add. */

#define FIRST_VERSION(name) __asm__(".symver " #name ", " #name "@GLIBC_2.17")

FIRST_VERSION(dlsym);
FIRST_VERSION(pthread_create);
FIRST_VERSION(pthread_getspecific);
FIRST_VERSION(pthread_join);
FIRST_VERSION(pthread_key_create);
FIRST_VERSION(pthread_mutex_trylock);
FIRST_VERSION(pthread_setname_np);
FIRST_VERSION(pthread_setspecific);
FIRST_VERSION(pthread_sigmask);

#undef FIRST_VERSION
