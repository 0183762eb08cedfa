"""The system calls that a program may make, as name:x86-64's number:aarch64's number."""

import os

MACHINES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}  # AUDIT_ARCH_*
MACHINE = os.uname().machine

# Harmless, or checked by the mounts or by Landlock.
FREE = """
    read:0:63 write:1:64 close:3:57 stat:4: fstat:5:80 lstat:6: newfstatat:262:79 statx:332:291
    poll:7: ppoll:271:73 select:23: pselect6:270:72 lseek:8:62 pread64:17:67 pwrite64:18:68
    readv:19:65 writev:20:66 sendfile:40:71 access:21: faccessat:269:48 faccessat2:439:439 pipe:22:
    pipe2:293:59 dup:32:23 dup2:33: dup3:292:24 fsync:74:82 fdatasync:75:83 ftruncate:77:46
    getdents64:217:61 getcwd:79:17 chdir:80:49 fchdir:81:50 rename:82: renameat:264:38
    renameat2:316:276 mkdir:83: mkdirat:258:34 rmdir:84: link:86: linkat:265:37 unlink:87:
    unlinkat:263:35 symlink:88: symlinkat:266:36 readlink:89: readlinkat:267:78 umask:95:166
    statfs:137:43 fstatfs:138:44 close_range:436:436 mmap:9:222 mprotect:10:226 munmap:11:215
    mremap:25:216 msync:26:227 madvise:28:233 brk:12:214 mbind:237:235 get_mempolicy:239:236
    membarrier:324:283 rt_sigaction:13:134 rt_sigprocmask:14:135 rt_sigreturn:15:139
    rt_sigpending:127:136 rt_sigtimedwait:128:137 rt_sigsuspend:130:133 sigaltstack:131:132
    pause:34: alarm:37: getitimer:36:102 setitimer:38:103 restart_syscall:219:128 nanosleep:35:101
    clock_nanosleep:230:115 clock_gettime:228:113 clock_getres:229:114 gettimeofday:96:169 time:201:
    times:100:153 getrusage:98:165 sysinfo:99:179 uname:63:160 getrandom:318:278 getcpu:309:168
    getpid:39:172 getppid:110:173 gettid:186:178 getpgrp:111: getuid:102:174 geteuid:107:175
    getgid:104:176 getegid:108:177 getresuid:118:148 getresgid:120:150 getgroups:115:158
    getrlimit:97:163 setrlimit:160:164 execve:59:221 exit:60:93 exit_group:231:94 wait4:61:260
    waitid:247:95 futex:202:98 set_tid_address:218:96 set_robust_list:273:99 rseq:334:293
    arch_prctl:158: sched_yield:24:124 sched_getaffinity:204:123 epoll_create1:291:20
    epoll_ctl:233:21 epoll_wait:232: epoll_pwait:281:22 eventfd2:290:19 sendto:44:206
    recvfrom:45:207 sendmsg:46:211 recvmsg:47:212 shutdown:48:210 getsockname:51:204
    getsockopt:55:209
"""
# Succeed and do nothing: no process leaves the group, and Landlock can't guard modes or times.
IGNORED = """
    setsid:112:157 setpgid:109:154 chmod:90: fchmod:91:52 fchmodat:268:53 utimensat:280:88
"""
# Depend on their arguments.
CHECKED = """
    open:2: openat:257:56 clone:56:220 fork:57: vfork:58: kill:62:129 tgkill:234:131 fcntl:72:25
    ioctl:16:29 prlimit64:302:261 socketpair:53:199
"""
# For setting up, and closed to programs.
SETUP = """
    seccomp:317:277 landlock_create_ruleset:444:444 landlock_add_rule:445:445
    landlock_restrict_self:446:446
"""


def numbers(table: str, machine: str = MACHINE) -> dict[str, int]:
    """The number of each call in a table, of those that the machine has."""
    found = {}
    for entry in table.split():
        name, x86_64, aarch64 = entry.split(":")
        number = {"x86_64": x86_64, "aarch64": aarch64}[machine]
        if number:
            found[name] = int(number)
    return found
