"""The open Python stack for the Rockchip RK3588 NPU."""
